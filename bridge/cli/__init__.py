"""The `flaxbridge` command. Torch and JAX load only once a command needs them."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import flaxbridge

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_PATH = "a checkpoint of any format that load_checkpoint reads, or a folder of steps; it may be a URL"


def _dtype(text: str) -> str:
    name = text.lower().rpartition(".")[2]
    return _DTYPES.get(name, name)


def _step(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"a step is a number from 0 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flaxbridge", description="The bridge between PyTorch and JAX/Flax."
    )
    parser.add_argument("--version", action="version", version=f"flaxbridge {flaxbridge.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    convert = command("convert", "copy a checkpoint into another format, one array at a time")
    convert.add_argument("source", metavar="SRC", help=_PATH)
    convert.add_argument(
        "destination",
        metavar="DST",
        help="a .safetensors file, a torch file (.pt, .pth, .bin, .ckpt), or else a folder for an Orbax step",
    )
    convert.add_argument(
        "--to", choices=("orbax", "safetensors", "torch"), help="instead of going by DST's suffix"
    )
    convert.add_argument(
        "--dtype", type=_dtype, choices=list(_DTYPES.values()), help="cast floating-point arrays"
    )
    convert.add_argument("--select", metavar="KEY", help="take only this top-level entry, such as state_dict")
    convert.add_argument(
        "--step", type=_step, help="the step to read (default: the highest), and the number of an Orbax step"
    )
    convert.add_argument("--overwrite", action="store_true", help="replace the file or step if it exists")
    convert.add_argument("--quiet", "-q", action="store_true", help="print nothing but errors")
    for name, summary, default in (
        ("inspect", "list a checkpoint's entries without reading its arrays", "the highest"),
        ("verify", "read every array, and compare it with its checksum", "all"),
    ):
        reader = command(name, summary)
        reader.add_argument("path", metavar="PATH", help=_PATH)
        reader.add_argument("--step", type=_step, help=f"default: {default}")
    command("doctor", "show versions, devices and attention back ends, and any mismatch with its fix")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 if all is well, 1 if not. Wrong usage exits with 2."""
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    module = importlib.import_module(f"{__name__}.{'doctor' if command == 'doctor' else 'checkpoints'}")
    try:
        status = getattr(module, command)(**options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ImportError, OSError, OverflowError, ValueError, MemoryError) as error:
        print(f"flaxbridge {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
