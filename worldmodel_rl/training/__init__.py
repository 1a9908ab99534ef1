"""One training run, from the request to the final report. Start reading at `Trainer.run_epoch`."""
