"""Check the GPUs, the driver, the torch build and the kernels, and name each fix."""

import argparse

from finback.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if there is anything to fix."


def execute(args: argparse.Namespace) -> int:
    from finback.doctor.examine import examine

    status = 0
    for finding in examine():
        if finding.fix:
            status = 1
            lines = f"PROBLEM  {finding.summary}\n    fix  {finding.fix}"
        else:
            lines = f"     ok  {finding.summary}"
        show(f"{lines}\n")
    return status
