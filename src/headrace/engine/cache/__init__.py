"""Who owns each KV page and state slot, and which prefixes they hold."""
