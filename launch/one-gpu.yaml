# One GPU. The recipe chooses the precision.
#   accelerate launch --config_file launch/one-gpu.yaml -m mlmkit train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
