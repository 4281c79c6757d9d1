"""A corpus in WeNet's formats: its list, and the utterances that a line or a shard describes.

Nothing here decodes audio or imports torch, so that a run can be planned without either.
"""
