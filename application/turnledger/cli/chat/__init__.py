"""`turnledger chat`: a small agent, written against the public API as any host would be."""
