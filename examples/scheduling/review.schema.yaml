type: object
properties:
  venue: {type: string, maxLength: 40}
  kind: {enum: [pub, cafe, restaurant, bakery]}
  liked: {type: boolean}
required: [venue, kind, liked]
