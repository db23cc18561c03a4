"""The chat format of a Mistral model that comes with only tekken.json, which holds no template."""

from typing import Any

from batchgen.model.checkpoint import Checkpoint

_FILE = "tekken.json"

_TURNS = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}SYSTEM_TURN"
    "{% elif message.role == 'user' %}[INST]LAST_USER{{ message.content }}[/INST]"
    "{% else %}{{ message.content.rstrip(' ') }}{{ eos_token }}{% endif %}{% endfor %}"
)
_WITH_SYSTEM_TURN = _TURNS.replace("LAST_USER", "").replace(
    "SYSTEM_TURN", "[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]"
)
# Before version 7, the system message opens the last user turn.
_WITHOUT_SYSTEM_TURN = _TURNS.replace("SYSTEM_TURN", "").replace(
    "LAST_USER",
    "{% if loop.last %}{% for each in messages if each.role == 'system' %}"
    "{{ each.content + '\n\n' }}{% endfor %}{% endif %}",
)


def tekken_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What its tokenizer_config.json would say. Nothing for any other model."""
    if checkpoint.has("tokenizer.json"):
        return {}
    checkpoint.fetch([_FILE])
    if not checkpoint.has(_FILE):
        return {}
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    if checkpoint.has("chat_template.json"):
        return tokens
    early = checkpoint.json(_FILE).get("config", {}).get("version") in ("v2", "v3")
    template = _WITHOUT_SYSTEM_TURN if early else _WITH_SYSTEM_TURN
    return tokens | {"chat_template": template}
