# FSDP2. The head is always sharded as one unit, so no wrapping policy is needed.
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # train.dtype sets the precision
num_machines: 1
num_processes: 8  # over all machines; --num_processes replaces it
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
