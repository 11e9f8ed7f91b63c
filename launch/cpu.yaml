# One process on the CPU.
#   accelerate launch --config_file launch/cpu.yaml -m mlmkit train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_machines: 1
num_processes: 1
