"""Checkpoints by name, of which a few are loaded at a time."""

import copy
import functools
import hashlib
import json
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from laya_jax._util.files import StrPath, expanded, require_format
from laya_jax.agent import Agent
from laya_jax.calibration import file as calibration_file
from laya_jax.calibration.calibration import Calibration
from laya_jax.checkpoints import filenames
from laya_jax.checkpoints.hub import ALIASES, DEFAULT_REPO, is_on_the_hub
from laya_jax.errors import ArgumentError, brief, suggestion, warn
from laya_jax.fitting.fit import resolve_calibration
from laya_jax.inference import pickling
from laya_jax.prompt.states import to_json

ModelSource = StrPath | tuple[StrPath, str | None]  # A folder or hub id, or one with a subfolder.

ENGLISH, MULTILINGUAL, TYPED = "english", "multilingual", "typed-decisions"
DEFAULT_MODELS: dict[str, ModelSource] = {
    name: (DEFAULT_REPO, ALIASES[name]) for name in (ENGLISH, MULTILINGUAL, TYPED)
}
STANDALONE_MODELS: dict[str, ModelSource] = {
    name: DEFAULT_REPO if name == ENGLISH else f"{DEFAULT_REPO}-{name}" for name in DEFAULT_MODELS
}
_FORMAT, _VERSION = "laya-jax-router", 1
_FILE_PATTERNS = (*filenames.DOWNLOADS, filenames.CALIBRATION, *filenames.GRAPHS)


def canonical(name: object) -> str:
    key = str(name).strip().lower()
    return (ALIASES[key] or ENGLISH) if key in ALIASES else key


class ModelCache:
    """Thread-safe. A model that is loading holds up no request for one that is loaded."""

    def __init__(self, capacity: int, options: Mapping[str, Any]) -> None:
        """`options` are arguments of `load` for all models."""
        self.capacity, self.sources = capacity, dict[str, ModelSource]()
        self.descriptions: dict[str, str] = {}  # Each source as one string.
        self.own_options: dict[str, dict[str, Any]] = {}  # Arguments of `load` for single models.
        self._options = options
        self._agents: OrderedDict[str, Agent] = OrderedDict()
        self._attached: set[str] = set()
        self._as_loaded: dict[str, tuple[dict[str, Any], Calibration]] = {}
        self._pinned: dict[str, str] = {}  # In one that was unpickled, each model's `_arguments`.
        self._lock, self._loading = threading.Lock(), threading.Lock()

    def resolve(self, name: object) -> str:
        if (key := canonical(name)) not in self.sources:
            hint = suggestion(name, self.sources)
            raise ArgumentError(
                f"there is no model {brief(name)}{hint}; there are {list(self.sources)}"
            )
        return key

    def register(self, name: str, source: ModelSource | Agent) -> str:
        key, given = canonical(name), list(source) if isinstance(source, tuple | list) else [source]
        is_path = 1 <= len(given) <= 2 and isinstance(given[0], str | os.PathLike)
        if not key or not (is_path or isinstance(source, Agent)):
            raise ArgumentError(
                f"the model {brief(name)} must be a folder, a hub id, (hub id, subfolder) or an "
                f"agent, not {brief(source)}"
            )
        self.unload(key)
        with self._lock:
            if isinstance(source, Agent):
                self.sources[key], self._agents[key] = (source.model_id, source.subfolder), source
                self._attached.add(key)
            else:
                self.sources[key] = source
                self._attached.discard(key)
            self._pinned.pop(key, None)
            self.descriptions[key] = "/".join(str(part) for part in self.source_of(key) if part)
        return key

    def source_of(self, key: str) -> tuple[StrPath, str | None]:
        source = self.sources[key]
        return (*source, None)[:2] if isinstance(source, tuple | list) else (source, None)

    def load(self, key: str) -> Agent:
        if agent := self._touch(key):
            return agent
        with self._loading:
            if agent := self._touch(key):
                return agent
            self._make_room()
            if key in self._attached:
                warn(f"the agent given as {key!r} was unloaded, so its edits are lost")
            agent = (
                _arrived(self._pinned[key])
                if key in self._pinned
                else Agent(**self._arguments(key))
            )
            as_loaded = copy.deepcopy(agent.cfg), agent.calibration
            with self._lock:
                self._agents[key], self._as_loaded[key] = agent, as_loaded
                self._attached.discard(key)
            return agent

    def unload(self, key: str | None) -> None:
        with self._lock:
            for name in [key] if key else list(self._agents):
                self._agents.pop(name, None)

    def loaded(self) -> dict[str, Agent]:
        """Least recently used first."""
        with self._lock:
            return dict(self._agents)

    def may_give_guarantees(self) -> bool:
        """Whether any model may abstain or give sets, as far as can be told without loading it."""
        loaded, published = self.loaded(), [*DEFAULT_MODELS.values(), *STANDALONE_MODELS.values()]
        for key, source in self.sources.items():
            is_known = source in published and not self._arguments(key).get("calibration")
            if not (is_known or key in self._attached):
                return True
        calibrations = [agent.calibration for agent in loaded.values()]
        return any(each.min_confidence or each.set_rules for each in calibrations)

    def __copy__(self) -> Self:
        twin = type(self)(self.capacity, self._options)
        with self._lock:
            for name in (
                "sources",
                "descriptions",
                "own_options",
                "_attached",
                "_as_loaded",
                "_pinned",
            ):
                setattr(twin, name, copy.copy(getattr(self, name)))
        twin._agents.update((key, copy.copy(agent)) for key, agent in self.loaded().items())
        return twin

    def __getstate__(self) -> tuple[str, dict[str, Agent]]:
        """Which models happen to be loaded is left out, so that use does not change the bytes."""
        loaded = self.loaded()
        carried = {
            key: loaded[key] for key in sorted(loaded) if not self._can_reload(key, loaded[key])
        }
        state = {
            "format": _FORMAT,
            "version": _VERSION,
            "capacity": self.capacity,
            "options": _to_plain(self._options),
            "own_options": self.own_options,
            "sources": {key: _spelt_out(source) for key, source in self.sources.items()},
            "descriptions": self.descriptions,
            "pinned": {
                key: self._pinned.get(key) or _pinned(self._arguments(key))
                for key in self.sources
                if key not in carried
            },
        }
        return to_json(state), carried

    def __setstate__(self, pickled: tuple[str, dict[str, Agent]]) -> None:
        text, carried = pickled
        state = json.loads(text)
        require_format(state, _FORMAT, _VERSION, "the pickled router")
        ModelCache.__init__(self, state["capacity"], _from_plain(state["options"]))
        for key, source in state["sources"].items():
            self.sources[key] = tuple(source) if isinstance(source, list) else source
        self.descriptions, self.own_options = state["descriptions"], state["own_options"]
        self._pinned, self._attached = state["pinned"], set(carried)
        self._agents.update(carried)

    def _arguments(self, key: str) -> dict[str, Any]:
        """Return what `load` is given for a model."""
        source, subfolder = self.source_of(key)
        options = dict(self._options)
        if not is_on_the_hub(source):  # A pin for all models is for those that can have one.
            options.pop("revision", None)
        options |= self.own_options.get(key, {})
        return {"model_id_or_path": source, "subfolder": subfolder, **options}

    def _can_reload(self, key: str, agent: Agent) -> bool:
        """Whether loading it again would lose nothing, such as an edit or a calibration."""
        if key in self._attached:
            return False
        return not agent.is_edited and (agent.cfg, agent.calibration) == self._as_loaded[key]

    def _make_room(self) -> None:
        """Drop the least recently used of the models that can be spared, until one more fits."""

        def is_spare(key: str, agent: Agent) -> bool:
            try:
                return self._can_reload(key, agent)
            except ArgumentError:  # It can no longer answer, as when it was closed.
                return True

        # Asking an agent may take up its edits, which is too slow to do under the lock.
        spare = [key for key, agent in self.loaded().items() if is_spare(key, agent)]
        with self._lock:
            for key in spare[: max(0, len(spare) + 1 - self.capacity)]:
                if key not in self._attached:  # It may have been since.
                    self._agents.pop(key, None)

    def _touch(self, key: str) -> Agent | None:
        with self._lock:
            if key in self._agents:
                self._agents.move_to_end(key)
            return self._agents.get(key)


def _pinned(arguments: Mapping[str, Any]) -> str:
    """Return arguments of `load` as JSON, with a local folder's full path and its digests."""
    plain = _to_plain(arguments)
    source = plain["model_id_or_path"] = os.fspath(arguments["model_id_or_path"])
    folder = expanded(source) / (arguments["subfolder"] or "")
    if not is_on_the_hub(arguments["model_id_or_path"]) and (folder / filenames.SETTINGS).is_file():
        plain["model_id_or_path"] = str(expanded(source).resolve())
        plain["expected_sha256"] = _digests(folder.resolve()) | dict(
            plain.get("expected_sha256") or {}
        )
    return to_json(plain)


def _arrived(pinned: str) -> Agent:
    """Load a model of an unpickled router, once for all the copies that reach this process."""
    return copy.copy(pickling.loaded_once(pinned, lambda: Agent(**_from_plain(json.loads(pinned)))))


def _to_plain(options: Mapping[str, Any]) -> dict[str, Any]:
    plain = pickling.portable(options)
    if plain.get("calibration") is not None:
        plain["calibration"] = calibration_file.to_json(resolve_calibration(plain["calibration"]))
    return plain


def _from_plain(plain: dict[str, Any]) -> dict[str, Any]:
    if plain.get("calibration") is None:
        return plain
    calibration = calibration_file.from_json(plain["calibration"], "the pickled router")
    return plain | {"calibration": calibration}


def _spelt_out(source: ModelSource) -> object:
    if isinstance(source, tuple | list):
        return [part and os.fspath(part) for part in source]
    return os.fspath(source)


def _digests(folder: Path) -> dict[str, str]:
    files = {file for pattern in _FILE_PATTERNS for file in folder.glob(pattern) if file.is_file()}
    return {
        file.relative_to(folder).as_posix(): _sha256(file, file.stat().st_ctime_ns)
        for file in sorted(files)
    }


@functools.lru_cache(maxsize=256)
def _sha256(file: Path, changed_at: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
