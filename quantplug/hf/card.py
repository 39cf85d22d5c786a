"""Write a checkpoint's model card, which says where it came from, how it was made, and how to serve it."""

import json
import logging
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantplug.atomic import write_atomically
from quantplug.checkpoint.extra_files import ADAPTER_FOLDER, CARD, LICENCES, SOURCE_CARD, matches
from quantplug.checkpoint.hub import ModelFiles
from quantplug.errors import printable
from quantplug.hf.request import SELF, Calibration, Request
from quantplug.hf.result import Written
from quantplug.version import __version__

logger = logging.getLogger(__name__)

MAX_CARD_BYTES = 8192  # A size for the whole folder keeps this much free.

_INHERITED = ("license", "license_name", "license_link", "language")


@dataclass(frozen=True)
class Divergence:
    """A measured KL divergence from the source, in nats a token."""

    kl_divergence: float
    standard_error: float | None  # A text of one window gives none.
    tokens: int
    text: str


@dataclass(frozen=True)
class Card:
    """The facts that a model card states."""

    name: str  # This is the name of the checkpoint's folder.
    source: ModelFiles | None
    requests: Sequence[Request]  # A converted checkpoint has none.
    written: Written
    speculation: Mapping[str, str] | None = None  # A drafter has these keys for vLLM's speculative config.
    needs_own_code: bool = False
    divergence: Divergence | None = None

    def write(self, folder: Path) -> None:
        """Write the card into the checkpoint's folder, which already holds the files that were copied."""
        from huggingface_hub import ModelCardData

        metadata = _inherited_metadata(folder / SOURCE_CARD)
        if self.source and not self.source.is_local:
            metadata |= {"base_model": str(self.source.name), "base_model_relation": "quantized"}
        front_matter = ModelCardData(**metadata, tags=["quantplug", self.written.format]).to_yaml()
        facts = [*self._origin(folder, metadata), *self._making(), *self._readers()]
        sections = [f"---\n{front_matter}\n---", f"# {_code(self.name)}", "\n".join(f"- {fact}" for fact in facts)]
        write_atomically(folder / CARD, "\n\n".join([*sections, self._serving()]).encode() + b"\n")

    def _origin(self, folder: Path, metadata: dict[str, Any]) -> list[str]:
        """Return the facts on the source and its licence."""
        source = "a model in memory"
        if self.source:
            source = _code(_public_name(self.source.name))
            if self.source.revision:
                source += f", at revision {_code(self.source.revision)}"
        if (folder / SOURCE_CARD).exists():
            source += f". The original card is [{SOURCE_CARD}]({SOURCE_CARD})"
        if (folder / ADAPTER_FOLDER).exists():
            source += f". Its PEFT adapter is, unchanged, in the folder `{ADAPTER_FOLDER}`"
        terms = [str(metadata[key]) for key in ("license", "license_name") if key in metadata]
        terms += sorted(path.name for path in folder.iterdir() if matches(path.name, LICENCES))
        licence = f"that of the source: {', '.join(map(_code, terms))}" if terms else "the source states none"
        return [f"**Source:** {source}.", f"**Licence:** {licence}."]

    def _making(self) -> list[str]:
        """Return the facts on how the weights were made, and how good they are."""
        counts = Counter(self.written.schemes.values()).most_common()
        weights = ", ".join(f"{count} matrices in {_code(scheme)}" for scheme, count in counts)
        facts = [f"**Weights:** {weights}, written as {_code(self.written.format)} by quantplug {__version__}."]
        for request in self.requests:
            skipped = f", skipping {', '.join(map(_code, request.skip))}" if request.skip else ""
            facts.append(f"**Recipe:** {_code(str(request.recipe))}{skipped}.")
            facts.append(f"**Calibration:** {_describe(request.calibration)}.")
        if not self.requests:
            facts.append("**Recipe:** none. The weights were already quantized, and keep their values.")
        if measured := self.divergence:
            error = "" if measured.standard_error is None else f" ± {measured.standard_error:.4f}"
            text = f"{measured.tokens} tokens of {_code(_public_name(measured.text))}"
            facts.append(
                f"**KL divergence from the source:** {measured.kl_divergence:.4f}{error} nats a token, on {text}."
            )
        return facts

    def _readers(self) -> list[str]:
        return [f"**Opens in:** {'; '.join(['quantplug', *self.written.readers])}."]

    def _serving(self) -> str:
        """Return the section with the command that serves the checkpoint."""
        path = f"./{_one_line(self.name)}"
        if self.speculation is not None:
            usual = {"model": path, "num_speculative_tokens": 3, "quantization": "quantplug"}
            speculation = json.dumps({**self.speculation, **usual})
            command = ["vllm", "serve", "TARGET", "--speculative-config", speculation]
        else:
            command = ["vllm", "serve", path, "--quantization", "quantplug"]
        if self.needs_own_code:
            command.append("--trust-remote-code")
        # No name can end an indented block, as it could a fenced one.
        return f"With quantplug installed beside vLLM, this serves it:\n\n    {shlex.join(command)}"


def _describe(calibration: Calibration | None) -> str:
    if calibration is None:
        return "none"
    parts = ["the model's own samples" if calibration.source == SELF else _code(_public_name(calibration.source))]
    if calibration.samples:
        parts.append(f"{calibration.samples} samples")
    if calibration.sample_length:
        parts.append(f"{calibration.sample_length} tokens a sample")
    return ", ".join([*parts, f"seed {calibration.seed}"])


def _inherited_metadata(card: Path) -> dict[str, Any]:
    """Return those entries of the source's card that hold for the result too. Warn if the card cannot be read."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    try:
        metadata = (metadata_load(card) or {}) if card.exists() else {}
    except (ValueError, YAMLError) as error:
        logger.warning("The source's model card gives no licence, since it cannot be read: %s", printable(str(error)))
        return {}
    return {key: metadata[key] for key in _INHERITED if metadata.get(key)}


def _public_name(name: str | Path) -> str:
    """Return a name on the hub as it is, and of a local path only the last part, since the rest may be private."""
    is_local = os.path.exists(name) or os.path.isabs(name)
    return os.path.basename(os.path.abspath(name)) if is_local else str(name)


def _one_line(text: str) -> str:
    """Return the text with its line breaks and control characters escaped."""
    return "\\n".join(printable(text).splitlines())


def _code(text: str) -> str:
    """Return a Markdown code span, in which any text stays text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{_one_line(text)}{padding}{fence}"
