"""sbatch, squeue and the other commands of Slurm."""
