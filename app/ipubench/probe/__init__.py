"""What observes a training job from inside its process: hooks on torch, and profilers.

A user's script may run in an environment without ipubench, where this folder is imported under another name.
So its modules import only each other, by relative imports, the standard library and torch.
"""
