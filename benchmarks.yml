# For Graphcore's runner: python3 -m examples_utils benchmark --spec benchmarks.yml
# Each run prints one line of this form: the whole job's rate, with warm-up already left out.
common_options: &common_options
  data:
    throughput:
      regexp: 'throughput: *(.*?) samples\/sec'
      reduction_type: final
  output:
    - [samples/sec, throughput]

ipubench_medium_train_gen_pod4:
  <<: *common_options
  description: Conformer-medium on four IPUs, at global batch 288.
  cmd: python3 app/train.py --config configs/conformer_medium.yaml --benchmark.backend ipu

ipubench_medium_train_gen_pod16:
  <<: *common_options
  description: Conformer-medium on a Pod16, at global batch 16,128.
  cmd: >-
    poprun --num-instances 2 --num-replicas 4 --ipus-per-replica 4
    python3 app/train.py --config configs/pod16.yaml

ipubench_medium_train_gen_pod64:
  <<: *common_options
  description: Conformer-medium on a Pod64, at global batch 16,128.
  cmd: >-
    poprun --num-instances 8 --num-replicas 16 --ipus-per-replica 4
    python3 app/train.py --config configs/pod64.yaml
