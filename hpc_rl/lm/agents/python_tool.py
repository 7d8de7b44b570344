"""The built-in tool `python`."""

from hpc_rl.lm.repeatable import repeatable
from hpc_rl.sandbox.sandbox import Sandbox

_MAX_CHARACTERS = 4000
# Models expect the value of a last expression to be shown, as in a notebook.
_RUNNER = """
import ast, sys, traceback, types
try:
    *body, last = ast.parse(open("main.py").read(), "main.py").body or ast.parse("pass").body
    runner, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    names = vars(sys.modules["__main__"])
    exec(compile(ast.Module(body, []), "main.py", "exec"), names)
    mode = "single" if isinstance(last, ast.Expr) else "exec"
    tree = ast.Interactive([last]) if mode == "single" else ast.Module([last], [])
    exec(compile(tree, "main.py", mode), names)
except Exception as error:
    frames = None if isinstance(error, SyntaxError) else error.__traceback__.tb_next
    traceback.print_exception(type(error), error, frames)
    sys.exit(1)
"""


@repeatable
async def python(code: str) -> str:
    """Run a Python program, and return what it prints. Each call starts afresh."""
    async with Sandbox() as box:
        result = await box.run(["python3", "-uc", _RUNNER], files={"main.py": code})
    output = (result.stdout + result.stderr).strip()
    if len(output) > _MAX_CHARACTERS:
        half = _MAX_CHARACTERS // 2
        output = f"{output[:half]}\n[...]\n{output[-half:]}"
    if result.limit:
        return f"{output}\nError: the program passed its {result.limit} limit.".lstrip()
    if result.returncode and not output:
        return f"Error: the program ended with status {result.returncode}."
    return output or "The program printed nothing."
