"""A tool is a plain function, sync or async. The model is shown its signature and docstring.

Its result, or the exception that it raises, is shown to the model and is not trained on.
Its arguments are whatever the model wrote, so never pass them to `eval` or to a shell.
"""

import ast
import operator

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def calculate(expression: str) -> float:
    """Work out an expression."""
    return value_of(ast.parse(expression.strip(), mode="eval").body)


def value_of(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            return OPERATORS[type(operation)](value_of(left), value_of(right))
    raise ValueError("Use only numbers, brackets and + - * /.")
