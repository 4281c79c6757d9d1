# Real audio through the whole speech pipeline, on the small corpus in datasets/. See docs/speech.md.
extends: train.yaml

encoder:
  max_len: 300

decoder:
  vocab_size: 31
  max_len: 32

train_dataset:
  use_generated_data: false
  data_mode: raw
  data_list: ../datasets/tiny_speech/data.list

vocab:
  vocab_path: ../datasets/tiny_speech/dictionary.txt

normalizer:
  cmvn: ../datasets/tiny_speech/global_cmvn
