"""What goes into a call and what comes out: prompts, options, results and text."""
