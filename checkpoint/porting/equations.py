"""Reads an `Einsum`'s equation as a linear layer."""

from __future__ import annotations

import dataclasses

import numpy as np

from flaxbridge.checkpoint.porting.links import PortingError


@dataclasses.dataclass(frozen=True)
class Equation:
    """The letters of each operand, and those of the kernel's axes that are torch's inputs and outputs."""

    input: str
    kernel: str
    output: str
    rows: str
    columns: str

    @classmethod
    def read(cls, text: str | None) -> Equation:
        if text is None:
            raise PortingError(
                "Flax's Einsum gets its equation when it is called. Pass sample_args to show it"
            )
        operands, _, output = text.replace(" ", "").partition("->")
        given, _, kernel = operands.partition(",")
        rows = "".join(axis for axis in given if axis in kernel and axis not in output)
        columns = "".join(axis for axis in output if axis in kernel and axis not in given)
        if not (rows and columns) or sorted(rows + columns) != sorted(set(kernel)) or "." in kernel:
            raise PortingError(
                f"Flax's Einsum {text!r} is no linear layer, in which each axis of the kernel is either summed "
                "with the input or new in the output"
            )
        return cls(given, kernel, output, rows, columns)

    @property
    def order(self) -> list[int]:
        """The transposition that brings the kernel's inputs before its outputs."""
        return [self.kernel.index(axis) for axis in self.rows + self.columns]

    def _places(self, rank: int) -> list[int]:
        output = self.output.replace("...", "." * (rank - len(self.output) + 3))
        return [output.index(axis) for axis in self.columns]

    def spread(self, columns: np.ndarray, rank: int) -> np.ndarray:
        """A value for each of torch's outputs, laid out to broadcast against an output of this rank."""
        return np.expand_dims(columns, [i for i in range(rank) if i not in self._places(rank)])

    def with_features_last(self, output: np.ndarray) -> np.ndarray:
        return np.moveaxis(output, self._places(output.ndim), range(-len(self.columns), 0))
