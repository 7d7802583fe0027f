"""`optimum-cli dynquant ...`. optimum imports every file in this namespace package, which has no __init__.py."""

from argparse import REMAINDER, ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo

from dynquant_hf_cli.app import app


class DynQuantCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="dynquant", help="Mixed-width quantization: quantize, inspect, eval, export and more.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        # Everything, --help included, is left for our own parser, so that options are declared once.
        parser.prefix_chars = "\0"
        parser.add_argument("arguments", nargs=REMAINDER)

    def run(self) -> None:
        app(self.args.arguments, prog_name="optimum-cli dynquant")


REGISTER_COMMANDS = [DynQuantCommand]
