"""Let people see their pipeline before it runs: a plan, its page, and a check against a plain loop."""
