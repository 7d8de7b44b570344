"""Checks that a job's code will find the sandbox and the served models that it asks for."""

import ast
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpc_rl.errors import BadInput, SandboxError
from hpc_rl.sandbox.process import try_sandbox
from hpc_rl.spec.checks.serve import unknown_name
from hpc_rl.spec.imports import import_strings, split
from hpc_rl.spec.job import Job
from hpc_rl.spec.local_modules import local_modules


class _Code(NamedTuple):
    """A piece of one of the user's files."""

    file: Path
    node: ast.AST
    # By the name that the file uses for it, what it imports from hpc_rl.
    ours: dict[str, str]

    def our_name(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name(name):
                return self.ours.get(name)
            case ast.Attribute(ast.Name("hpc_rl"), name):
                return name
        return None


def check_services(job: Job) -> bool:
    """Returns whether the job uses the sandbox. Call it before the user's code is imported."""
    uses_sandbox = job.names_sandbox
    for code in _reachable_code(job):
        uses_sandbox |= code.our_name(code.node) == "Sandbox"
        match code.node:
            case ast.Call(called, [ast.Constant(str(name))]) if name not in job.serve:
                if code.our_name(called) == "served_model":
                    place = f"{code.file}:{code.node.lineno}"
                    raise BadInput(f"{place}: served_model {unknown_name(name, job)}")
    # In a container, only the replicas can tell.
    if uses_sandbox and not job.cluster.container:
        try:
            try_sandbox(job.sandbox)
        except SandboxError as error:
            raise BadInput(str(error)) from None
    return uses_sandbox


def _reachable_code(job: Job) -> Iterator[_Code]:
    """All that the job's functions lead to by name. Their files may hold other jobs' too."""
    named = import_strings(job)
    definitions: dict[str, list[_Code]] = defaultdict(list)
    for file in local_modules(named, os.getcwd()):
        # A file that only a function imports may be broken, and never be run.
        with suppress(SyntaxError, ValueError):
            for name, code in _definitions_in(file):
                definitions[name].append(code)
    waiting = [part for text in named for part in split(text)[1].split(".")]
    while waiting:
        for code in definitions.pop(waiting.pop(), []):
            for node in ast.walk(code.node):
                yield code._replace(node=node)
                match node:
                    case ast.Name(name) | ast.Attribute(attr=name) | ast.alias(name):
                        waiting.append(name)


def _definitions_in(file: Path) -> Iterator[tuple[str, _Code]]:
    tree = ast.parse(file.read_bytes())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    ours = {a.asname or a.name: a.name for n in imports if n.module == "hpc_rl" for a in n.names}
    for statement in tree.body:
        match statement:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name, _Code(file, statement, ours)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield name, _Code(file, statement, ours)
            case ast.ImportFrom(names=aliases):
                yield from ((a.asname, _Code(file, a, ours)) for a in aliases if a.asname)
