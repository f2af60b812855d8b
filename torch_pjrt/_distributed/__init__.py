"""The "tpu_dist" process group, and what a job's ranks need before they open the plugin."""
