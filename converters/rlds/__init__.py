"""RLDS: episodes as TensorFlow Datasets stores them, read without TensorFlow.

`dataset` numbers the episodes of a folder's shards, `shards` cuts out one record, `example` parses it, and `features`
gives its flat lists their shapes. `describe` and `streams` make an episode of those.
"""
