"""Fine-tune distilgpt2 on several machines over a slow link. They may differ in speed, and may come and go.

    home$  python examples/train_together.py           # prints a ticket
    cloud$ python examples/train_together.py TICKET    # any member's

Only the lines that name p2psync differ from a script for one machine. It needs `transformers` and `accelerate`, and
downloads the model from Hugging Face.
"""

import argparse
import hashlib
import logging
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import p2psync

parser = argparse.ArgumentParser()
parser.add_argument("ticket", nargs="?")
parser.add_argument("--listen", default="0.0.0.0:0")
parser.add_argument("--relay", help="the ticket of a p2psync relay, if the others cannot reach this machine")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="together")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--tokens", type=int, default=64, help="in each row of a batch")
args = parser.parse_args()

logging.basicConfig(format="%(message)s")
logging.getLogger("p2psync").setLevel(logging.INFO)

# The text is Python's language reference. Its first rows are kept for measuring.
text = " ".join(" ".join(topics.values()).split())
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model).backend_tokenizer.encode(text).ids)
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.tokens, args.tokens)]
model = AutoModelForCausalLM.from_pretrained(args.model)
settings = TrainingArguments(args.output, max_steps=args.steps, per_device_train_batch_size=args.batch, report_to=[])
trainer = Trainer(model, settings, train_dataset=rows[8:], eval_dataset=rows[:8])

with p2psync.Node(listen=args.listen, relay=args.relay) as node:
    print("ticket:", node.ticket, flush=True)
    p2psync.transformers.attach(trainer, node, join=args.ticket, average=True, progress=True)
    trainer.train()

weights = hashlib.sha256()
for parameter in model.parameters():
    weights.update(parameter.detach().cpu().numpy())
print(f"loss {trainer.evaluate()['eval_loss']:.3f}, weights {weights.hexdigest()[:12]}")
