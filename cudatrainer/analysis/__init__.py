"""What follows training: comparing and plotting runs, and diagnosing and permuting a net."""
