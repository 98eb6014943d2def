"""What the readers of #PBS, #$ and #BSUB scripts share."""
