# Every rank holds the whole head. The fastest choice wherever it fits.
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # train.dtype sets the precision
num_machines: 1
num_processes: 8  # over all machines; --num_processes replaces it
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
