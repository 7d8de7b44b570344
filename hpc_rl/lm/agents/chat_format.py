"""A chat with tools as tokens, turn by turn, also for a template that knows nothing of tools."""

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tool_support import EXAMPLE, ToolSupport, call_as_dict, call_id
from hpc_rl.lm.model.chat_template import MARK, ChatTemplate, Message, Tools, require_texts


class ChatFormat:
    """Tokenizes a chat with tools. Raises BadInput for one that the template can't show."""

    def __init__(self, template: ChatTemplate, parser_name: str | None) -> None:
        self.template = template
        self.support = ToolSupport(template, parser_name)

    def opening(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        """The tokens before the first reply."""
        return self.template.encode(self.template.render_prompt(*self._adapted(messages, tools)))

    def continuation(
        self, earlier: Sequence[Message], new: Sequence[Message], tools: Tools, last_token: int
    ) -> list[int]:
        """The tokens between the reply that ends `earlier`, in `last_token`, and the next one."""
        # Only what follows the mark is used, so earlier replies can be cut down to what any
        # template takes.
        chat = [*map(self._shortened, earlier[:-1]), self._marked(earlier[-1])]
        ending = self._after_mark(chat, tools, add_generation_prompt=False)
        following = self._after_mark([*chat, *new], tools, add_generation_prompt=True)
        require_texts(new, following)
        vocabulary = self.template.vocabulary
        end = self._end_token.search(ending)
        if end and (last_token in vocabulary.stop_ids or calls_in(earlier[-1])):
            # The model wrote what comes before the end token.
            following = following.removeprefix(ending[: end.start()])
        elif calls_in(earlier[-1]):
            following = following.removeprefix(ending)
        tokens = self.template.encode(following)
        if not tokens or tokens[0] not in vocabulary.added:
            return tokens
        # A turn has one end token, which is the model's own if it chose one. But GLM and Gemma stop
        # at the token that begins the next turn, which no other can replace.
        begins_turn = not end or following.removeprefix(vocabulary.added[tokens[0]])[:1].isalpha()
        is_replaced = last_token in vocabulary.stop_ids and not begins_turn
        return tokens[1:] if is_replaced or tokens[0] == last_token else tokens

    def reply_tokens(self, earlier: Sequence[Message], reply: Message, tools: Tools) -> list[int]:
        """A given reply as the model would write it, up to and with the token that ends it."""
        prompt = self.template.render(*self._adapted(earlier, tools))
        chat = self._adapted([*earlier, reply], tools)
        whole = self.template.render(*chat, add_generation_prompt=False)
        text = whole.removeprefix(prompt)
        if not whole.startswith(prompt):
            # The prompt opens or closes the reasoning, and the template leaves that out of a reply.
            marks = self.template.vocabulary.open_reasoning(self.template.encode(prompt))
            text = _after_common_start(prompt, whole)
            if marks and marks.closer not in text:
                text = f"{marks.filler}{marks.closer}{text}"
            text = text.removeprefix(marks.opener) if marks else text
        require_texts([reply], text)
        tokens, vocabulary = self.template.encode(text), self.template.vocabulary
        ends = [
            n
            for n, token in enumerate(tokens)
            if self._end_token.fullmatch(vocabulary.added.get(token, ""))
        ]
        # Some models end a turn with the token that begins the next.
        return tokens[: ends[0] + 1] if ends else [*tokens, *sorted(vocabulary.stop_ids)[:1]]

    def call_opening(self, names: Sequence[str]) -> list[int]:
        """The tokens with which every call of one of these tools begins."""
        write = self.support.parser.write
        # With several, the model chooses the whole name.
        tried = names if len(names) == 1 else ["a", "b"]
        calls = [write(ToolCall(name, given)) for name in tried for given in ({}, {"a": 1})]
        return list(os.path.commonprefix([self.template.encode(call) for call in calls]))  # noqa: RUF071

    def try_tools(self, tools: Tools) -> None:
        """Raises BadInput unless a call of the first tool can be read, and its result shown."""
        self.support.check_parser()
        name = tools[0]["function"]["name"]
        call = call_as_dict(ToolCall(name, {}), call_id(0))
        chat: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        self.opening(chat[:1], tools)
        self.continuation(
            chat, [{"role": "tool", "tool_call_id": call["id"], "content": "9981"}], tools, -1
        )

    def _shortened(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        calls = message.get("tool_calls")
        if not calls:
            return {"role": "assistant", "content": message["content"]}
        kept = calls if self.support.writes_several_calls else calls[:1]
        return {"role": "assistant", "content": "", "tool_calls": kept}

    def _marked(self, reply: Message) -> Message:
        """The reply, with the mark as the last thing that the model wrote."""
        if not (reply.get("tool_calls") and self.support.writes_calls):
            return {"role": "assistant", "content": MARK}
        *others, last = self._shortened(reply)["tool_calls"]
        marked = call_as_dict(ToolCall(last["function"]["name"], {"a": MARK}), last["id"])
        return {"role": "assistant", "content": "", "tool_calls": [*others, marked]}

    def _after_mark(self, chat: Sequence[Message], tools: Tools, **options: Any) -> str:
        _, found, after = self.template.render(*self._adapted(chat, tools), **options).partition(
            MARK
        )
        if not found:
            raise BadInput(
                "The chat template leaves out earlier replies. Set data.chat_template to another."
            )
        return after

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        """Finds a stop token, or the template's own end of a reply where the model lacks it."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": MARK}]
        ending = self.template.encode(self._after_mark(chat, [], add_generation_prompt=False))
        vocabulary = self.template.vocabulary
        own = [vocabulary.added[token] for token in ending if token in vocabulary.added]
        ends = [*vocabulary.stop_texts, *([] if vocabulary.stop_ids & set(ending) else own[:1])]
        return re.compile("|".join(map(re.escape, ends)) or "(?!)")

    def _adapted(self, messages: Sequence[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Write into the messages' text whatever the template has no form for."""
        adapted: list[Message] = []
        for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
            if not are_results:
                adapted += map(self._with_calls_adapted, run)
            elif self.support.shows_results:
                adapted += (_with_tool_name(result, messages) for result in run)
            else:
                texts = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
                adapted.append({"role": "user", "content": "\n".join(texts)})
        if tools and not self.support.lists_tools:
            return self._with_tool_list(adapted, tools), []
        return adapted, tools

    def _with_calls_adapted(self, message: Message) -> Message:
        if not (calls := calls_in(message)):
            return message
        if self.support.writes_calls:
            if len(calls) > 1 and not self.support.writes_several_calls:
                raise BadInput("The chat template shows only one tool call in a message.")
            as_text = self.support.takes_arguments_as_text
            pairs = zip(calls, message["tool_calls"], strict=True)
            listed = [call_as_dict(call, each.get("id", ""), as_text) for call, each in pairs]
            return message | {"tool_calls": listed}
        parts = [message["content"], *map(self.support.parser.write, calls)]
        return {"role": message["role"], "content": "\n".join(filter(None, parts))}

    def _with_tool_list(self, messages: list[Message], tools: Tools) -> list[Message]:
        """Describe the tools in the first message, since some templates have no system role."""
        listed = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.support.parser.write(EXAMPLE)
        tool_list = "\n".join(["You have these tools:", *listed, "To call one, write:", example])
        first, *rest = messages
        parts = (
            [first["content"], tool_list]
            if first["role"] == "system"
            else [tool_list, first["content"]]
        )
        return [first | {"content": "\n\n".join(parts)}, *rest]


def calls_in(message: Message) -> list[ToolCall]:
    functions = (call["function"] for call in message.get("tool_calls") or [])
    return [ToolCall(function["name"], function["arguments"]) for function in functions]


def _after_common_start(prompt: str, whole: str) -> str:
    """What `whole` has after the start that it shares with `prompt`. No tag is cut in two."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071  # These are no paths.
    return whole[len(re.sub(r"<[^<>]*$", "", shared)) :]


def _with_tool_name(result: Message, messages: Sequence[Message]) -> Message:
    """OpenAI's API gives a result only its call's id, and some templates need the tool's name."""
    calls = (call for message in messages for call in message.get("tool_calls") or [])
    names = [c["function"]["name"] for c in calls if c.get("id") == result.get("tool_call_id")]
    return {"name": names[-1]} | result if names else result
