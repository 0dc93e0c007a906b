"""An agent's task: arithmetic that is too long to do in one's head, with a calculator to call.

As a script it writes problems to the file that it is given. As a plugin it supplies the scheduler `calculator` and
the reward `used_calculator`. The built-in `accuracy` judges the last message.
"""

import argparse
import ast
import json
import operator
import random
from fractions import Fraction
from pathlib import Path
from typing import Any

TOOL = {
    "name": "calculator",
    "description": "Works out an expression of numbers, brackets and + - * / exactly.",
    "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
}
# No powers: without them a short expression has a short value.
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
LONGEST = 200  # characters


def value_of(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            return value_of(node.operand) * (-1 if isinstance(node.op, ast.USub) else 1)
        case ast.BinOp() if type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
    raise ValueError("only numbers, brackets and + - * / are allowed")


def calculate(name: str, arguments: str) -> str:
    """A mistake is the model's, so it gets a message and may try again."""
    try:
        expression = json.loads(arguments)["expression"]
    except (ValueError, KeyError, TypeError):
        expression = None
    if name != TOOL["name"] or not isinstance(expression, str) or len(expression) > LONGEST:
        return f'Error: call calculator with {{"expression": "..."}}, of at most {LONGEST} characters.'
    try:
        value = value_of(ast.parse(expression.strip(), mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.12g}"
    except ZeroDivisionError:
        return "Error: division by zero."
    except (SyntaxError, ValueError, OverflowError) as error:
        return f"Error: {error}."


def used_calculator(rollout_infos: list[dict[str, Any]]) -> list[float]:
    return [float(infos.get("results", 0) > 0) for infos in rollout_infos]


def problem(draw: random.Random) -> dict[str, Any]:
    a, b, c = (draw.randint(100, 9999) for _ in range(3))
    expression, answer = draw.choice([(f"{a} * {b} + {c}", a * b + c), (f"({a} - {b}) * {c}", (a - b) * c)])
    return {"prompt": f"What is {expression}?", "solution": str(answer), "tools": [TOOL]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write problems for the calculator, as JSON lines.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    source = random.Random(args.seed)
    args.file.write_text("".join(json.dumps(problem(source)) + "\n" for _ in range(args.rows)), encoding="utf-8")
else:
    from swift.rollout import MultiTurnScheduler, multi_turns  # the trainer supplies this module to its plugins

    class Calculator(MultiTurnScheduler):
        def check_finished(self, request: Any, choice: Any, turn: int) -> bool:
            return not choice.message.tool_calls or super().check_finished(request, choice, turn)

        def step(self, request: Any, choice: Any, turn: int) -> dict[str, Any]:
            answers = [calculate(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
            request.messages += [{"role": "tool", "content": answer} for answer in answers]
            results = sum(
                each["role"] == "tool" and not each["content"].startswith("Error") for each in request.messages
            )
            return {"infer_request": request, "rollout_infos": {"results": results}}

    multi_turns["calculator"] = Calculator
