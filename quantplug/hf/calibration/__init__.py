"""Calibrate a language model: get samples of text, and find quantized weights that keep the model's outputs on them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from quantplug.checkpoint.hub import ModelFiles
from quantplug.hf.calibration.kl_estimate import Fisher, estimate_kl, fisher_information
from quantplug.hf.calibration.resume import ResumableSteps
from quantplug.hf.calibration.samples import read_samples, write_samples
from quantplug.hf.calibration.sequential import Calibrated, batches_of, calibrate, run_now
from quantplug.hf.calibration.size import Budget
from quantplug.hf.request import SELF, Calibration
from quantplug.hf.text import load_tokenizer
from quantplug.scheme import Scheme

_TRIAL_STRIDE = 3  # The trial that precedes the choice of widths uses one batch in this many.


class CalibrationRun:
    """One calibration of a model's layers. The model is not changed."""

    def __init__(
        self,
        model: Any,
        schemes: Mapping[str, Scheme],
        options: Calibration,
        origin: ModelFiles | None,
        device: torch.device,
        steps: ResumableSteps | None = None,
    ) -> None:
        """Get the samples. `schemes` names layers in the model's blocks, and `origin` has its tokenizer.

        The model must pass `check_calibratable`. With `steps`, each finished step is kept for a later run.
        """
        self._model = model
        self._schemes = schemes
        self._seed = options.seed
        self._device = device
        self._steps = steps
        self._run_step = steps.run if steps else run_now
        tokenizer = load_tokenizer(origin, model.config) if origin else None
        shape = {"count": options.samples, "length": options.sample_length}
        if options.source == SELF:
            self._depend_on(options)
            self._samples = self._run_step(
                "Samples", partial(write_samples, model, tokenizer, device, options.seed, **shape)
            )
        else:
            self._samples = read_samples(options.source, model, tokenizer, **shape)
            self._depend_on(options.seed, self._samples.tolist())

    def calibrate(self) -> dict[str, Calibrated]:
        """Calibrate each layer, and return the results by name."""
        return self._calibrate(self._schemes, self._samples, "Calibrating")

    def fit_widths(self, budget: Budget) -> None:
        """Choose each layer's width so that the layers fit the budget. That takes a trial on some of the samples."""
        uniform = {name: replace(scheme, bits=budget.uniform_bits) for name, scheme in self._schemes.items()}
        trial = self._calibrate(uniform, torch.cat(batches_of(self._samples)[::_TRIAL_STRIDE]), "Measuring harm")
        widths = budget.choose_widths(trial, estimate_kl(trial, self.fisher))
        self._schemes = {name: replace(scheme, bits=widths[name]) for name, scheme in self._schemes.items()}

    @cached_property
    def fisher(self) -> dict[str, Fisher]:
        """Return the Fisher information of each layer, with which `estimate_kl` weighs its errors."""
        self._depend_on(list(self._schemes))
        measure = partial(fisher_information, self._model, self._schemes, self._samples, self._device, self._seed)
        return self._run_step("Fisher", measure)

    def _calibrate(self, schemes: Mapping[str, Scheme], samples: Tensor, label: str) -> dict[str, Calibrated]:
        self._depend_on(schemes)
        return calibrate(self._model, schemes, samples, self._device, self._run_step, label)

    def _depend_on(self, *settings: object) -> None:
        if self._steps:
            self._steps.depend_on(*settings)
