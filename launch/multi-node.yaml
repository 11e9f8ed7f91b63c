# Two machines of 8 GPUs that share output_dir. Run this on each, with its own rank:
#   accelerate launch --config_file launch/multi-node.yaml --main_process_ip HOST --machine_rank 0 \
#     -m mlmkit train RECIPE
# For another size, add --num_machines and --num_processes, which counts the GPUs of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
