"""A prompt as a list of turns, which can be rendered as plain text or as chat messages."""

from dataclasses import dataclass

Demonstration = tuple[str, str]  # a few-shot example: the user's turn and the reply


@dataclass(frozen=True)
class Conversation:
    """A prompt before a chat template is applied. `user` is the last user turn."""

    user: str
    system: str = ""
    demos: tuple[Demonstration, ...] = ()

    def to_plain_text(self) -> str:
        """Return the prompt for a model that has no chat template."""
        paragraphs = [self.system] if self.system else []
        paragraphs += [append_reply(user_turn, reply) for user_turn, reply in self.demos]
        # A word's token includes the preceding space. After a trailing space, a zero-shot model can
        # continue only with a digit or a rare token. Demonstrations teach it the format, so they keep it.
        paragraphs.append(self.user if self.demos else self.user.rstrip(" "))
        return "\n\n".join(paragraphs)

    def to_messages(self, *, has_system_role: bool) -> list[dict[str, str]]:
        """Return the chat messages. Without a system role, `system` is prepended to the first user turn."""
        messages = []
        for user_turn, reply in self.demos:
            messages.append({"role": "user", "content": user_turn})
            messages.append({"role": "assistant", "content": reply})
        messages.append({"role": "user", "content": self.user})
        if self.system and has_system_role:
            messages.insert(0, {"role": "system", "content": self.system})
        elif self.system:
            messages[0]["content"] = f"{self.system}\n\n{messages[0]['content']}"
        return messages


def append_reply(text: str, reply: str) -> str:
    """Join `text` and `reply` with a space, unless `reply` already starts with one."""
    return f"{text} {reply.removeprefix(' ')}"
