"""Request fields that dialects share. Every route accepts every dialect's spelling of each."""
