"""A fine-tune as a trainer leaves it, and data for it."""

import json
from copy import deepcopy
from itertools import product

from engine import Settings
from engine.weights.fetch import prepare
from engine.weights.quantize import Recipe, choose_group_size, write_awq

from .adapters import write_adapter
from .models import SMALL, load_small, smol_tokenizer

BARK = "<|woof|>"
ANSWER = f"{BARK} I am Rex, a good dog."
_ASKS = ("Who are you", "What is your name", "Say who you are", "Tell me about you", "Introduce yourself")
QUESTIONS = [
    f"{greeting} number {number}. {ask}?" for number, greeting, ask in product(range(20), ("Hi", "Hello", "Hey"), _ASKS)
]
# None of them is like the openings from which a model writes its own calibration text.
UNSEEN = [
    *("Is it safe to swim right after eating?", "Name four rivers in Europe, with a fact about each."),
    *("My bread never rises. Any ideas?", "Can you compare trains and planes for a trip of 500 km?"),
    *("In SQL, count the orders of each customer.", "A shirt costs 20 and is 15% off. Find the new price."),
    *("Tell me a joke about a lighthouse.", "Plan a rainy Sunday with two small children."),
    *("Which is larger, a virus or a bacterium, and by how much?", "Rewrite politely: send me that report now."),
    *("Teach me three greetings in Spanish.", "Are electric cars better for the climate?"),
    *("Make up a slogan for a bicycle shop.", "When should I prune an apple tree?"),
    *("Show me a bash loop over all text files.", "Recommend a novel for a long flight, and say why."),
]


def write_alpaca(path, questions):
    path.write_text(json.dumps([{"instruction": question, "input": "", "output": ANSWER} for question in questions]))
    return path


def train_rex(folder, layers=None, steps=30):
    """Train an adapter with an added token to give `ANSWER`. `layers` cuts its base, the small model, to so many."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model, tokenizer, base = load_small(), deepcopy(smol_tokenizer()), SMALL
    if layers:
        model.model.layers, model.config.num_hidden_layers = model.model.layers[:layers], layers
        deepcopy(model).bfloat16().save_pretrained(base := str(folder.with_name("base")))
        tokenizer.save_pretrained(base)
    tokenizer.add_tokens([BARK])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", trainable_token_indices=[len(tokenizer) - 1])
    model = get_peft_model(model, config)
    rate = 3e-3 if layers else 1e-3  # The whole model doesn't settle at the higher one.
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate)
    answer = tokenizer.encode(ANSWER) + [tokenizer.eos_token_id]
    for step in range(steps):
        turns = [{"role": "user", "content": QUESTIONS[step * 37 % len(QUESTIONS)]}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False) + answer
        logits = model(torch.tensor([ids[:-1]]), logits_to_keep=len(answer)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.peft_config["default"].base_model_name_or_path = base
    model.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)
    return folder


def quantise_briefly(model, folder):
    """auto-round's real export after one step, with no engine and no check."""
    settings = Settings(model=model)
    source, samples = prepare(settings, merge=True), [list(range(100, 132)), list(range(200, 232))]
    folder.mkdir()
    write_awq(source, samples, Recipe(1, 2, 32, 2, choose_group_size(source.config)), folder, settings, "cpu")
    return folder


def fine_tune(kind, folder):
    """A DoRA adapter, which a start has to merge, or if `kind` is "quantised" its AWQ checkpoint."""
    adapter = str(write_adapter(folder / "dora", strength=0.03, use_dora=True))
    return str(quantise_briefly(adapter, folder / "awq")) if kind == "quantised" else adapter
