"""Which settings are fastest?"""
