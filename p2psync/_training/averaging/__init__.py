"""Training together on a slow link: `TrainingSync(average=True)`. docs/internals/rounds.md describes it.

run        the training thread's side, on every rank
member     the node's side: the group, the channels (`mesh`) and the background work
shared     the shared state, and the corrections that wait for the training thread
rounds     who leads, and which offers make up a round, with `pace` and `history`. No I/O
method     what an offer holds, and how a round is merged. No I/O
"""
