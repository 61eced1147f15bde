"""A Llama for vLLM's `load_format: dummy`, with a tokenizer, made without a download."""

import json
from dataclasses import asdict
from random import Random

from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from deployments.bench import texts

CONTEXT = 2048
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_dummy_model(folder, shape):
    tokenizer = _tokenizer(shape.vocab_size)
    config = asdict(shape) | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": CONTEXT,
        "torch_dtype": "bfloat16",
        "bos_token_id": tokenizer.token_to_id(START),
        "eos_token_id": tokenizer.token_to_id(END),
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "chat_template": TEMPLATE,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file({}, folder / "model.safetensors")  # Tokenyard refuses a folder with no weights.
    return folder


def _tokenizer(size):
    """Each of the benchmark's words is one token, as it is in a trained model's vocabulary."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([texts.story(Random(0), 5000), "user\nassistant"], trainer)

    # Dummy weights may choose any id, and each must be text for its arrival to be timed.
    content = json.loads(tokenizer.to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"Ġw{id_}": id_ for id_ in range(len(vocabulary), size - 2)}
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_special_tokens([START, END])
    return tokenizer
