"""HGX boards, and a stand-in for Fabric Manager and fmpm. The real ones cannot be had here."""
