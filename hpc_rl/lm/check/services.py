"""Checks that a job's code will find the sandbox and the served models that it asks for."""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpc_rl.errors import BadInput, SandboxError
from hpc_rl.sandbox.process import try_sandbox
from hpc_rl.spec.checks.serve import unknown_name
from hpc_rl.spec.imports import import_strings
from hpc_rl.spec.job import Job
from hpc_rl.spec.local_modules import local_modules


def check_services(job: Job) -> bool:
    """Returns whether the job uses the sandbox. Call it before the user's code is imported."""
    nodes = list(_users_code(job))
    for file, node in nodes:
        match node:
            case ast.Call(
                ast.Name("served_model") | ast.Attribute(attr="served_model"),
                [ast.Constant(str(name))],
            ) if name not in job.serve and b"hpc_rl" in file.read_bytes():
                raise BadInput(f"{file}:{node.lineno}: served_model {unknown_name(name, job)}")
    uses_sandbox = job.names_sandbox or any(_is_our_sandbox(node) for _, node in nodes)
    # In a container, only the replicas can tell.
    if uses_sandbox and not job.cluster.container:
        try:
            try_sandbox(job.sandbox)
        except SandboxError as error:
            raise BadInput(str(error)) from None
    return uses_sandbox


def _users_code(job: Job) -> Iterator[tuple[Path, ast.AST]]:
    for file in local_modules(import_strings(job), os.getcwd()):
        # A file that only a function imports may be broken, and never be run.
        with suppress(SyntaxError, ValueError):
            yield from ((file, node) for node in ast.walk(ast.parse(file.read_bytes())))


def _is_our_sandbox(node: ast.AST) -> bool:
    match node:
        case ast.ImportFrom("hpc_rl", names):
            return any(each.name == "Sandbox" for each in names)
        case ast.Attribute(ast.Name("hpc_rl"), "Sandbox"):
            return True
    return False
