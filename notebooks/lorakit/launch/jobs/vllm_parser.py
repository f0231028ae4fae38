"""Gives a replica's command to vLLM's own parser, and starts nothing.

It runs alone, on the image as the replicas find it: before the trainer's packages are installed.
"""

import pkgutil
import sys


def parse(command: list[str]) -> None:
    from vllm import __version__, platforms

    # With no GPU, a CUDA build cannot even make its parser. `vllm bench` gets round that in the same way.
    if platforms.current_platform.is_unspecified():
        from vllm.platforms.cpu import CpuPlatform

        platforms.current_platform = CpuPlatform()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(command[command.index("serve") :])
    serve.validate(args)
    for name in args.middleware:  # vLLM would import it only after loading the model
        pkgutil.resolve_name(name)
    print(f"ok  flags: vLLM {__version__} would serve {args.model_tag} with {args.max_loras} adapter slots")


if __name__ == "__main__":
    parse(sys.argv[1:])
