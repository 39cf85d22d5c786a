"""Turn one record into text. It holds a text, or a chat in one of the usual layouts."""

import json
import logging
from typing import Any

from quantplug.logs import warn_once

logger = logging.getLogger(__name__)

# A record is read by the first of these that it has: a chat, a text, or a prompt with its reply.
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_TEXT_COLUMNS = ("text", "content")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)
_CONTEXT_COLUMNS = ("input", "context")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}

Message = dict[str, Any]


class BadRecord(Exception):
    """A record gives no text. The message continues a sentence that starts with the record's place."""


def is_message(value: Any) -> bool:
    """Return whether the value is one turn of a chat, as OpenAI or ShareGPT spell it."""
    if not isinstance(value, dict):
        return False
    return ("role" in value and ("content" in value or "tool_calls" in value)) or {"from", "value"} <= value.keys()


def has_text_column(record: Any, column: str | None) -> bool:
    """Return whether the record has the named column or, if none is named, the columns of a known layout."""
    if not isinstance(record, dict):
        return False
    names = set(map(_plain_name, record))
    if column is not None:
        return _plain_name(column) in names
    return not names.isdisjoint(_CHAT_COLUMNS + _TEXT_COLUMNS) or any(map(names.issuperset, _PAIRS))


def record_text(record: Any, column: str | None, tokenizer: Any) -> str:
    """Return a record's text, or raise BadRecord. With no tokenizer, a chat is only checked and joined."""
    if isinstance(record, BadRecord):
        raise record
    fields = {}
    content = record
    if isinstance(record, dict):
        if not has_text_column(record, column):
            raise BadRecord(
                f"has the columns {', '.join(map(repr, record)):.500}; name the one to read, as in SOURCE:column=NAME"
            )
        # A table has a null or an empty cell where JSON has no key.
        fields = {_plain_name(name): value for name, value in record.items() if value not in (None, "", [])}
        content = _content(fields) if column is None else _chat_or_text(fields.get(_plain_name(column)))
    text = _chat_text(content, fields, tokenizer) if isinstance(content, list) else content
    if not isinstance(text, str) or not text.strip():
        raise BadRecord("has no text")
    try:
        text.encode()
    except UnicodeError as error:
        raise BadRecord("holds a lone surrogate, which is no character") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")  # Text files and CSV files are read so too.


def _plain_name(column: str) -> str:
    return column.strip().lower()


def _content(fields: dict[str, Any]) -> Any:
    """Return the text or the list of messages that a record's layout gives, or None."""
    for name in _CHAT_COLUMNS:
        if name in fields:
            return _chat_or_text(fields[name])
    for name in _TEXT_COLUMNS:
        if name in fields:
            return fields[name]
    for prompt_name, reply_name in _PAIRS:
        if prompt_name in fields and reply_name in fields:
            context = [fields[name] for name in _CONTEXT_COLUMNS if name in fields and name != prompt_name]
            return _turns("user", fields[prompt_name], *context) + _turns("assistant", fields[reply_name])
    return None


def _chat_or_text(value: Any) -> Any:
    """Return the chat that a string holds as JSON, which is how a CSV file stores one, or else the value itself."""
    decoded = _decoded(value)
    return decoded if isinstance(decoded, list) and all(map(is_message, decoded)) else value


def _decoded(value: Any) -> Any:
    """Return the list or object that a string holds as JSON, or else the value itself."""
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _turns(role: str, value: Any, *context: Any) -> list[Any]:
    """Return one side of a prompt and its reply as messages, which it may be already."""
    value = _chat_or_text(value)
    if isinstance(value, list) and all(map(is_message, value)):
        return value
    return [{"role": role, "content": "\n\n".join(map(_content_text, (value, *context)))}]


def _chat_text(turns: list[Any], fields: dict[str, Any], tokenizer: Any) -> str:
    """Return a chat as the model's template spells it, with the system prompt and the tools among `fields`."""
    messages = [_message(turn) for turn in turns]
    if not any(message["content"] or "tool_calls" in message for message in messages):
        raise BadRecord("has no text")
    system = next((fields[name] for name in _SYSTEM_COLUMNS if name in fields), None)
    if isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if tokenizer is None or not tokenizer.chat_template:
        if tokenizer is not None:
            warn_once(logger, "The model has no chat template, so each turn of a chat is read as a paragraph")
        return "\n\n".join(message["content"] for message in messages if message["content"])
    tools = _without_nulls(_decoded(fields.get("tools")))
    try:
        return tokenizer.apply_chat_template(messages, tools=tools if isinstance(tools, list) else None, tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything.
        raise BadRecord(f"is a chat that the model's chat template does not take: {error!s:.300}") from error


def _message(turn: Any) -> Message:
    """Return a turn in the form that chat templates take: a standard role, a string, and arguments as an object."""
    if not is_message(turn):
        raise BadRecord('has a message without "role" and "content", or "from" and "value"')
    message = _without_nulls(turn)
    role = str(message.pop("from", None) or message.get("role", "")).lower()
    if not role:
        raise BadRecord("has a message without a role")
    message["role"] = _ROLES.get(role, role)
    message["content"] = _content_text(message.pop("value", None) or message.get("content", ""))
    calls = _decoded(message.pop("tool_calls", None))
    if calls and isinstance(calls, list):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _tool_call(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or "arguments" not in function:
        return call
    return call | {"function": function | {"arguments": _without_nulls(_decoded(function["arguments"]))}}


def _content_text(content: Any) -> str:
    """Return a message's content as a string. Of a list of parts, only the texts count."""
    if isinstance(content, list):
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        return "\n".join(text for text in texts if isinstance(text, str))
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)  # A tool's result, or a number as an answer.


def _without_nulls(value: Any) -> Any:
    """Return a copy without the keys whose value is null, which parquet adds wherever another record has the key."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
