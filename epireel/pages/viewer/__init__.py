"""`epireel view`: a local web app that shows the report's pages for the store as it is now, and can edit it.

server.py answers the requests, from the store that live_store.py keeps open. lists.py makes the pages about the whole
store. pages.py makes an episode's page, stills.py its pictures, and replies.py the plots of a policy's replies.
editing.py saves an edit of one episode, bulk.py one of several, and undoing.py takes either back.
"""
