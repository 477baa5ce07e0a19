# DeepSpeed ZeRO-1. Needs: pip install -e '.[deepspeed]'
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard  # the same command runs on every machine
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: false
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # train.dtype sets the precision
num_machines: 1
num_processes: 8  # over all machines; --num_processes replaces it
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
