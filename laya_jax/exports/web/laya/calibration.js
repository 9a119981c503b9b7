// Reading a calibration, and finding what it does to a question.

import { fail, within } from "./errors.js";
import { areFinite } from "./numbers.js";
import { BUCKETS, identity, TYPES } from "./questions.js";
import { brief, entriesOf, isDict, isNumber, isString, strip } from "./values.js";
import { requireFormat, requireVersion } from "./versions.js";

const ABSTAIN_ALWAYS = 1.0001; // The next rounded confidence after the highest there can be.
const LANGUAGE_CODE = /^([a-z]{0,3}|posix)(\.|$)/;

const keyOf = (id, type, labels) => JSON.stringify([String(id), type, labels.map(identity)]);
export const primaryLanguage = (tag) =>
  isString(tag)
    ? strip(tag).split(/[-_]/)[0].toLowerCase()
    : fail(`a language must be a code such as "de", not ${brief(tag)}`);

export function parseThresholds(given, name) {
  const entries = isDict(given) ? entriesOf(given) : [["default", given]];
  if (!entries.length) fail(`${name} is empty; leave it out to accept every answer`);
  const checked = ([key, value]) => {
    if (key !== "default" && !BUCKETS.includes(key)) {
      fail(`${name} is keyed by "default" or a bucket such as "choice:3-5", not ${brief(key)}`);
    }
    const isValid = isNumber(value) && ((value >= 0 && value <= 1) || value === ABSTAIN_ALWAYS);
    return isValid ? [key, Number(value)] : fail(`${name} must be from 0 to 1, not ${brief(value)}`);
  };
  return Object.fromEntries(entries.map(checked));
}

function parseTemperatures(tables, inherited, isClamped, warn) {
  const served = (name, value) => {
    if (!Number.isFinite(value)) fail(`the temperature of ${name} is ${brief(value)}, not a number`);
    const clamped = isClamped ? Math.min(5, Math.max(0.5, value)) : Math.max(Number.MIN_VALUE, value);
    if (clamped !== value) warn(`the temperature of ${name}, ${value}, is applied as ${clamped}`);
    return clamped;
  };
  const [byType, byBucket] = [tables?.temperature ?? inherited, tables?.temperature_by_options ?? {}];
  if (!Array.isArray(byType) || byType.length !== 3) fail('"temperature" must list three numbers');
  if (!isDict(byBucket)) fail('"temperature_by_options" must be an object');
  for (const key of Object.keys(byBucket)) {
    if (!BUCKETS.includes(key)) warn(`${brief(key)} is no option bucket`);
  }
  const entries = [...TYPES.map((type, index) => [type, byType[index]]), ...Object.entries(byBucket)];
  return Object.fromEntries(entries.map(([name, value]) => [name, served(name, value)]));
}

/** A calibration file of ours or of upstream's. It is checked whole before any of it is used. */
export function parseCalibration(file, manifest, warn) {
  if (file?.temperature == null) fail('it has no "temperature"');
  if (typeof file.version === "number") requireVersion(file.version, 2);
  if ("laya_jax" in file) requireFormat(file.laya_jax, "laya-jax-calibration", 5);
  const own = file.laya_jax ?? {};
  const temperaturesOf = (tables) => parseTemperatures(tables, file.temperature, own.is_clamped ?? true, warn);
  const byBucket = (name) => {
    if (!isDict(own[name] ?? {})) fail(`"${name}" must be an object by bucket`);
    return Object.keys(own[name] ?? {}).length ? parseThresholds(own[name], `"${name}"`) : {};
  };
  const byQuestion = (name, isValid) => {
    const table = new Map();
    within(`"${name}"`, () => {
      for (const entry of own[name] ?? []) {
        const key = entry.bucket || keyOf(entry.id, entry.type, entry.options);
        const isSound = isValid(entry, entry.options?.length ?? 1) && !table.has(key);
        if (!isSound) fail(`the entry for ${brief(entry.bucket ?? entry.id)} is invalid or repeated`);
        table.set(key, entry);
      }
    });
    return table;
  };
  const binning = file.binning_map ?? {};
  if (!isDict(binning)) fail('"binning_map" must be an object by bucket');
  for (const [bucket, entry] of Object.entries(binning)) {
    const isWhole = entry?.bins > 0 && areFinite(entry.values, entry.bins);
    if (!isWhole || entry.values.some((value) => value < 0 || value > 1)) {
      fail(`"binning_map" needs "bins" for ${bucket}, and that many "values" from 0 to 1`);
    }
  }
  const isRounded = manifest.dtype !== "float32"; // And so unlike the checkpoint in that type.
  const precision = isRounded ? `ONNX ${manifest.dtype}` : manifest.dtype;
  // Files of version 1 hold only the first part of the digest.
  const isForCheckpoint = `${manifest.weights}+`.startsWith(`${own.weights}+`);
  // A graph that was changed on purpose is no longer that checkpoint's.
  const isChanged = Object.values(manifest.files).some(({ checksum }) => checksum == null);
  if (own.weights && (isChanged ? isForCheckpoint : !isForCheckpoint)) {
    warn("it was fitted for other weights, and is applied all the same");
  } else if (own.dtype && own.dtype !== precision) {
    warn(`it was fitted in ${own.dtype} and is applied in ${precision}, so it may be off`);
  }
  const languages = Object.entries(own.lang_temperatures ?? {});
  return {
    temperatures: temperaturesOf(file),
    languages: new Map(languages.map(([tag, tables]) => [primaryLanguage(tag), temperaturesOf(tables)])),
    binning,
    thresholds: byBucket("min_confidence"),
    setFloors: byBucket("set_floors"),
    mixtures: byBucket("mixtures"),
    scalings: byQuestion("questions", ({ scale, matrix, slope, bias }, count) => {
      const rows = scale || !matrix ? [scale ?? slope] : matrix.length === count ? matrix : [null];
      return [...rows, bias].every((row) => areFinite(row, count));
    }),
    priors: byQuestion("priors", ({ weights }, count) => areFinite(weights, count) && Math.min(...weights) > 0),
    setRules: byQuestion("set_rules", ({ floors, score, penalty, free_ranks: freeRanks }, count) => {
      const hasFloors = areFinite(floors, 1) || areFinite(floors, count);
      return hasFloors && ["lac", "aps", "raps"].includes(score) && areFinite([penalty, freeRanks]);
    }),
    promisedFor: (own.promised_for ?? []).map(String),
    promisedWordings: new Map((own.promised_wordings ?? []).map(({ id, wordings }) => [String(id), wordings])),
  };
}

function isReworded(question, known) {
  const wording = ({ instructions, options, order }) => JSON.stringify([instructions, options, order]);
  return known?.length > 0 && !known.map(wording).includes(wording(question));
}

/** What a calibration does to one question. A caller's `thresholds` take the place of its own, in the buckets they cover. */
export function ruleFor(calibration, question, language, thresholds) {
  const { bucket, warn } = question;
  const [id, key] = [String(question.id), keyOf(question.id, question.type, question.labels)];
  const own = calibration.languages.get(language);
  if (language && !own && calibration.languages.size && !LANGUAGE_CODE.test(language)) {
    warn(`${brief(language)} is not a language code such as "de", so no language's own temperatures are applied`);
  }
  const temperatures = own ?? calibration.temperatures;
  const prior = calibration.priors.get(key)?.weights;
  let scaling = calibration.scalings.get(key);
  const fitted = [...calibration.scalings.values(), ...calibration.priors.values()];
  if (!scaling && !prior && fitted.some((entry) => String(entry.id) === id)) {
    warn("it was calibrated with other options, or in another order, so its own scaling is not applied");
  }
  if (isReworded(question, scaling?.wordings)) {
    warn("it was calibrated in another wording, so its own scaling is not applied");
    scaling = undefined;
  }
  const floor = calibration.setFloors[bucket];
  const plainSets = floor === undefined ? undefined : { floors: [floor], score: "lac" };
  const sets = calibration.setRules.get(key) ?? calibration.setRules.get(bucket) ?? plainSets;
  const given = thresholds?.[bucket] ?? thresholds?.default;
  const isGuaranteed = sets || (bucket in calibration.thresholds && given === undefined);
  const isNew = calibration.promisedFor.length > 0 && !calibration.promisedFor.includes(id);
  if (isGuaranteed && (isNew || isReworded(question, calibration.promisedWordings.get(id)))) {
    warn("the guarantees were fitted on other questions or another wording, and do not cover it");
  }
  return {
    temperature: temperatures[bucket] ?? temperatures[question.type],
    scaling,
    uniformShare: own || scaling ? 0 : (calibration.mixtures[bucket] ?? 0),
    prior,
    bins: own ? undefined : calibration.binning[bucket]?.values,
    threshold: given ?? calibration.thresholds[bucket] ?? (thresholds ? 0 : undefined),
    sets,
  };
}
