"""A logged request asks for one reply. Its earlier replies are history, whoever wrote them."""

from dataclasses import replace

from eagle3_mla.data.conversations.conversation import Conversation, Message


def with_fixed_history(conversation: Conversation) -> Conversation:
    """Return the conversation with only its last turn open to a new answer."""
    messages = conversation.messages
    asked = max((index for index, each in enumerate(messages) if each.role in ("user", "tool")), default=0)
    history = [replace(m, context_only=True) if m.role == "assistant" else m for m in messages[: asked + 1]]
    last_turn = list(messages[asked + 1 :])
    if all(message.role != "assistant" for message in last_turn):
        last_turn.append(Message("assistant"))  # or else each of several questions would get an answer
    return replace(conversation, messages=(*history, *last_turn))
