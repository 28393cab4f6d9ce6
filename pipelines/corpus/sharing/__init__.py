"""Sharing: plan a partition's packs so that documents that begin alike form trees.

    sorting     puts the documents in order of their ids, and finds their common prefixes
    families    runs these steps, and gives each document its place in a pack
    cutting     cuts a family that is larger than a pack into trees, repeating its trunk
    emptying    empties the emptiest packs into the room that the others have left
    forks       moves forks that lie a few tokens apart to one place, where a pack has room
    estimate    guesses from a sample what sharing would save

A *family* is all the documents of a partition that begin alike, and a *trunk* is the prefix that
several have in common. A *unit* is what must stay in one pack: a group, or a document in none.
"""
