"""How often a target accepts a drafter's token, when the drafter is dense, has a 4-bit head, or has 4-bit layers too.

    python benchmarks/acceptance.py TARGET DRAFTER [--recipes RECIPE ...] [--tokens 96]

The target samples answers to chat prompts, and each drafter then reads those answers. A greedy draft is accepted if it
is the target's likeliest token. A sampled one is accepted with the probability `sum(min(p, q))`, at temperature 1.

A drafter is served in `int4-g128` because here that does as well as `int4-g64-hqq`, and is smaller.
"""

import argparse
from itertools import product

import torch
from report import markdown
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantplug import quantize
from quantplug.hf.load import default_device

TASKS = (
    "Explain {} to a child.",
    "Write a short story about {}.",
    "Write a Python program that simulates {}.",
    "Make up a math problem about {}, and solve it step by step.",
)
TOPICS = ("the tides", "a bank loan", "a chess game", "vaccines", "city traffic", "an election", "bees", "a bakery")


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(default_device())


def sample_answers(name, tokens):
    """Return the prompts with the target's answers, their attention mask, and the logits of each answer's tokens."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": task.format(topic)}] for task, topic in product(TASKS, TOPICS)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    prompts = prompts.to(default_device())
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": tokens}
    output = load(name).generate(**prompts, **sampling, return_dict_in_generate=True, output_logits=True)
    is_end = output.sequences[:, -len(output.logits) :] == tokenizer.eos_token_id
    is_answer = is_end.cumsum(1) - is_end.long() == 0  # up to the first end token, and with it
    logits = torch.stack([step.bfloat16() for step in output.logits], 1)
    mask = torch.cat([prompts.attention_mask, is_answer], 1)
    return output.sequences, mask, [rows[kept] for rows, kept in zip(logits, is_answer, strict=True)]


def final_states(drafter, ids, mask, target_logits):
    """Return, for each answer, the drafter's inputs to its head at the places where it drafts that answer."""
    return [
        drafter.base_model(row[kept.bool()][None, :-1], use_cache=False).last_hidden_state[0, -len(logits) :]
        for row, kept, logits in zip(ids, mask, target_logits, strict=True)
    ]


def accepted(states, head, target_logits):
    """Return `[answers, 2]`: how many greedy drafts are accepted, and how many sampled ones on average."""
    counts = []
    for state, logits in zip(states, target_logits, strict=True):
        target = logits.float().softmax(-1)
        draft = (state @ head.T).float().softmax(-1)
        greedy = (target.argmax(-1) == draft.argmax(-1)).sum()
        counts.append([greedy.item(), torch.minimum(target, draft).sum().item()])
    return torch.tensor(counts)


def percentages(counts, lengths, sign=""):
    """Return the share of all tokens for each column of `counts`, with a standard error that goes by whole answers."""
    shares = counts.sum(0) / lengths.sum()
    errors = (counts - shares * lengths[:, None]).std(0) * len(lengths) ** 0.5 / lengths.sum()
    return [f"{100 * share:{sign}.1f} ± {100 * error:.1f}" for share, error in zip(shares, errors, strict=True)]


def rounded(weight, recipe):
    return quantize(weight, recipe).dequantize(weight.dtype)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("drafter")
    parser.add_argument("--recipes", nargs="+", default=["int4-g128-sym", "int4-g128", "int4-g64-hqq"])
    parser.add_argument("--tokens", type=int, default=96, help="of each answer, at most")
    options = parser.parse_args()
    ids, mask, target_logits = sample_answers(options.target, options.tokens)
    lengths = torch.tensor([len(logits) for logits in target_logits])

    drafter = load(options.drafter)
    dense_head = drafter.get_output_embeddings().weight
    dense_layers = {layer: layer.weight.data for layer in drafter.base_model.modules() if isinstance(layer, nn.Linear)}
    dense_states = final_states(drafter, ids, mask, target_logits)
    dense = accepted(dense_states, dense_head, target_logits)
    rows = [["Dense", *percentages(dense, lengths), "", ""]]
    for recipe in options.recipes:
        head = rounded(dense_head, recipe)
        for layer, weight in dense_layers.items():
            layer.weight.data = rounded(weight, recipe)
        cases = {"head": dense_states, "head and layers": final_states(drafter, ids, mask, target_logits)}
        for part, states in cases.items():
            counts = accepted(states, head, target_logits)
            rows.append(
                [f"`{recipe}` {part}", *percentages(counts, lengths), *percentages(counts - dense, lengths, "+")]
            )
    print(f"\n{options.drafter} drafts for {options.target}: {len(lengths)} answers, {lengths.sum()} tokens\n")
    print(markdown(["Drafter", "Greedy, %", "Sampled, %", "Greedy, change", "Sampled, change"], rows))


if __name__ == "__main__":
    main()
