"""The names of the files in a checkpoint's folder."""

SETTINGS = "rl_agent_config.json"
ENCODER = "encoder"
TOKENIZER = "tokenizer"
ENCODER_CONFIG = "config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")

SAFETENSORS = "model.safetensors"  # The weights in Laya's format.
MANIFEST = "laya_jax.json"  # The weights in the Flax format: this file and the folder below.
PARAMS = "params"

TRAINING_REPORT, QUESTIONS = "train_report.json", "questions.json"  # Added by training.

# All that a checkpoint's folder may hold, and so all that overwriting one may replace.
ENTRIES = {SETTINGS, ENCODER, TOKENIZER, SAFETENSORS, MANIFEST, PARAMS, TRAINING_REPORT, QUESTIONS}

EXPORT, CALIBRATION = "export.json", "calibration.json"  # An export has these, and a graph.
ONNX, STABLEHLO, STABLEHLO_WEIGHTS = "model.onnx", "model.stablehlo", "weights.npz"
GRAPHS = (ONNX, f"{ONNX}.data", STABLEHLO, STABLEHLO_WEIGHTS)
MODEL_FILES = (SETTINGS, SAFETENSORS, MANIFEST, EXPORT, *GRAPHS)

DOWNLOADS = (
    *(SETTINGS, f"{ENCODER}/*", f"{TOKENIZER}/*"),
    *(SAFETENSORS, MANIFEST, f"{PARAMS}/*", EXPORT),
)
