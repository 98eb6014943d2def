"""The reader of sbatch scripts."""
