"""One folder for each back end. Each meets `runtime.contract`."""
