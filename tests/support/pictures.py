"""Pictures for tests, and a small random SmolVLM in the same files as the real one."""

import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests.support.models import tokenizer_json

TILE_EDGE, TILE_TOKENS = 32, 4
_GRID = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_CONTROLS = ["<global-img>", *_GRID, "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
# As SmolVLM's does, it leaves out the space before a picture that starts a message.
_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ ':' }}"
    "{% if turn.content is string %}{{ ' ' ~ turn.content }}{% else %}"
    "{% for part in turn.content %}{% if part.type == 'image' %}<image>"
    "{% else %}{{ ' ' * loop.first ~ part.text }}{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def noise(seed, width=48, height=40):
    """Large blotches, which resizing does not even out."""
    blotches = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def cut_short(seed=0):
    """Its header is whole, so only decoding it tells."""
    return saved(noise(seed, 200, 200), "JPEG")[:-400]


def write_seeing_model(folder, kind="idefics3"):
    import torch
    import transformers

    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.add_special_tokens(_CONTROLS)
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
    text = {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), "hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=shape | text | {"max_position_embeddings": 1024, "pad_token_id": 0},
        vision_config=shape | {"hidden_size": 48, "image_size": TILE_EDGE, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokenizer.token_to_id("<image>"),
    )
    model, generator = transformers.AutoModelForImageTextToText.from_config(config), torch.Generator()
    generator.manual_seed(0)
    for name, weight in model.named_parameters():
        x = torch.randn(weight.shape, generator=generator)
        weight.data = x * 1.5 / x[0].numel() ** 0.5 if x.dim() > 1 else x / 10 + name.endswith("weight")
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": _TEMPLATE}))
    tiling = {"size": {"longest_edge": 3 * TILE_EDGE}, "max_image_size": {"longest_edge": TILE_EDGE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(tiling))
    return folder


class Reference:
    """transformers' own processor and model, in float32."""

    def __init__(self, name, revision=None, tile_tokens=TILE_TOKENS):
        import torch
        import transformers
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        tiling = Idefics3ImageProcessorPil.from_pretrained(name, revision=revision)
        self.processor = transformers.Idefics3Processor(
            tiling, tokenizer, tile_tokens, tokenizer.chat_template
        )
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, dtype=torch.float32
        )

    def inputs(self, *turns, **options):
        """A turn is a role and then its parts, each a text or a picture."""
        messages = [{"role": role, "content": list(map(_part, parts))} for role, *parts in turns]
        pictures = [part for turn in turns for part in turn if not isinstance(part, str)]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        return self.processor(
            text=text, images=[pictures] if pictures else None, return_tensors="pt", **options
        )

    def answer(self, *turns, max_tokens, allowed=None, **options):
        inputs, tokenizer = self.inputs(*turns, **options), self.processor.tokenizer
        [tokens] = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_tokens,
            eos_token_id=tokenizer.eos_token_id,
            prefix_allowed_tokens_fn=allowed and (lambda *_: allowed),
        )
        return tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def _part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
