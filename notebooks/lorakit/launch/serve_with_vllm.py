"""Does what the command `vllm serve` does. It runs alone, in the environment that has vLLM.

That command first looks up a distribution named `vllm`, and so fails on the CPU build, which has another name.
"""

if __name__ == "__main__":
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args()
    serve.validate(args)
    serve.cmd(args)
