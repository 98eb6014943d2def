#!/bin/sh
#SBATCH --job-name=primes
#SBATCH --array=1-20
#SBATCH --time=5
#SBATCH --mem=100M
#SBATCH --output=results/primes-%a.txt

limit=$((SLURM_ARRAY_TASK_ID * 10000))
echo "$(seq "$limit" | factor | grep -c '^[0-9]*: [0-9]*$') primes up to $limit, counted in pool $ANYQ_POOL"
