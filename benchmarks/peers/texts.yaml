# What a household asks for, in three kinds. All of it is made up. No two texts share a sentence, since servers
# draft from their earlier replies. A structured request's `fields` become a strict JSON schema.
edits:
  - text: |-
      Correct the spelling in this letter. Reply with the corrected letter only.

      Dear Mrs Okafor,
      I am writting to tell you that the radiator in the back bedroom has been leeking since Tuesday. We have put a bowl under the valve, but the carpet is allready damp. Could you send somone to look at it this week? We are at home every afternoon after three.
      Kind regards,
      The tenants of flat 4
  - text: |-
      Rename the variable `t` to `total` in this function. Reply with the code only.

      def weekly_cost(readings, price_per_kwh, standing_charge):
          t = 0
          for day, kwh in readings.items():
              if kwh < 0:
                  raise ValueError(f"negative reading on {day}")
              t += kwh * price_per_kwh + standing_charge
          return round(t, 2)
  - text: |-
      Take the eggs off this shopping list and add two lemons. Give the whole list again.

      - 2 litres of oat milk
      - a dozen eggs
      - 500 g of red lentils
      - washing-up liquid
      - 3 tins of chopped tomatoes
      - a bunch of coriander
      - batteries for the kitchen scales
      - wholemeal bread, sliced
  - text: |-
      The swimming gala has moved from Thursday to Friday. Rewrite this notice with the new day and change nothing else.

      The year five swimming gala takes place on Thursday at the leisure centre on Mill Road. Children should bring a towel, goggles and a coin for the lockers. The coach leaves school at nine and returns before lunch. Parents who want to watch must sign in at reception.
  - text: |-
      Change the time in this automation to 22:30. Reply with the full YAML.

      alias: Porch light off at night
      triggers:
        - trigger: time
          at: "23:00:00"
      conditions:
        - condition: state
          entity_id: binary_sensor.front_door
          state: "off"
      actions:
        - action: light.turn_off
          target:
            entity_id: light.porch
  - text: |-
      Put this diary entry into the past tense.

      We leave the campsite early and follow the river north. The path is muddy, so the children walk in the stream instead. At the second bridge we stop for sandwiches and watch a heron. It starts to rain just as we reach the village, and the only cafe is closed.
  - text: |-
      Rewrite this recipe with butter in place of the olive oil.

      Warm two spoons of olive oil in a wide pan and soften one chopped onion in it. Stir in 300 g of rice and let it turn glassy. Add hot stock a ladle at a time for eighteen minutes. Fold in the peas, season well, and finish with a little more olive oil.
  - text: |-
      Set "retries" to 5 in this JSON and reply with the whole file.

      {
        "source": "/srv/photos",
        "destination": "attic-nas:/backups/photos",
        "schedule": "daily",
        "retries": 2,
        "exclude": ["*.tmp", "thumbnails/"],
        "notify": {"on_failure": true, "on_success": false}
      }
  - text: |-
      Make this message more polite, keeping all of its facts.

      Your van has blocked our drive three mornings this week. On Wednesday I missed the 7:40 train because of it. There are free spaces behind the bakery, two minutes away. Park there from now on.
  - text: |-
      Add a row for Sunday, when Ines waters the plants, to this table. Reply with the whole table.

      | Day | Who | Chore |
      | --- | --- | --- |
      | Monday | Tomas | empties the dishwasher |
      | Tuesday | Ines | takes out the bins |
      | Thursday | Marek | vacuums the stairs |
      | Saturday | Tomas | cleans the rabbit hutch |
  - text: |-
      Which part of this policy is about bicycles? Quote it word for word.

      Jewellery is covered up to 1,500 for any one item. Bicycles are covered away from the home only while they are locked through the frame to something that cannot be moved, and never between midnight and six in the morning unless they are inside a locked building. Frozen food is covered after a power cut of more than twelve hours.
  - text: |-
      Add a comment above each command of this script, and reply with the script.

      #!/bin/sh
      mount /dev/disk/by-label/spare /mnt/spare
      rsync -a --delete /home/shared/ /mnt/spare/shared/
      find /mnt/spare/logs -name '*.log' -mtime +30 -delete
      umount /mnt/spare
structured:
  - text: "Fill in the details of this bill as JSON. Northgate Water, account 55-20931. Charges for April to June come to 84.60, payable by 21 July."
    fields: {supplier: string, account_number: string, amount_due: number, due_date: string}
  - text: "Turn this command into JSON: dim the reading lamp in the study to forty percent."
    fields: {action: [turn_on, turn_off, set_brightness], device: string, room: string, brightness_percent: integer}
  - text: "Make a calendar entry in JSON. Dentist for Mira on 3 October at 14:15, Harbour Street surgery, takes half an hour."
    fields: {title: string, date: string, start_time: string, duration_minutes: integer, location: string}
  - text: "Give a title and three tags for this bookmark, as JSON. It explains how to prune apple trees in winter so that they bear more fruit."
    fields: {title: string, tags: strings}
  - text: "Extract the contact as JSON. Thanks for your enquiry. Dariusz Wren, Wren Roofing, 555-0142, office@wrenroofing.example"
    fields: {full_name: string, company: string, phone: string, email: string}
  - text: "File this scanned page, in JSON. Certificate of roadworthiness for a grey estate car, issued by Lowfield Garage on 9 January, valid for one year."
    fields: {document_type: [invoice, certificate, letter, contract], correspondent: string, issued_on: string, summary: string}
  - text: "Read this receipt into JSON. Corner Hardware: wood glue 4.20, sandpaper 2.75, two hinges 6.00. Total 12.95, paid by card."
    fields: {shop: string, items: strings, total: number, payment_method: [cash, card, voucher]}
  - text: "Describe this camera event in JSON. At 02:12 a fox crossed the back lawn and left through the hedge."
    fields: {subject: [person, animal, vehicle, parcel], time: string, needs_attention: boolean, description: string}
  - text: "Summarise this delivery message as JSON. Your parcel QX7731902 from Pagewright Books arrives tomorrow between 10 and 12. No signature is needed."
    fields: {tracking_number: string, sender: string, delivery_window: string, signature_required: boolean}
  - text: "Suggest a quick vegetarian supper for three people, as JSON."
    fields: {dish: string, servings: integer, minutes: integer, ingredients: strings}
  - text: "Record this booking as JSON. Night ferry from Holm to Varde, leaving 28 August, cabin 412, two adults and one dog, reference KD82LM."
    fields: {departure_port: string, arrival_port: string, travel_date: string, adults: integer, booking_reference: string}
  - text: "Sort this email, in JSON. The choir's rehearsal is cancelled tonight because the hall has no heating. Please confirm that you have seen this."
    fields: {category: [school, club, bill, advert], urgency: [low, normal, high], reply_needed: boolean, reason: string}
prose:
  - text: Why does bread go stale faster in the fridge?
  - text: Begin a bedtime story about a lighthouse keeper's cat.
  - text: How should I prepare a small garden for its first frost?
  - text: Explain compound interest to a twelve-year-old.
  - text: Write a toast for my aunt's retirement from the railway.
  - text: What is the difference between a heat pump and a gas boiler?
  - text: Describe a good way to spend a rainy Sunday with two toddlers.
  - text: Tell me how the Romans built their roads.
  - text: I keep waking at four in the morning. What might help?
  - text: Write a short poem about moving house.
  - text: What should I look at when buying a second-hand piano?
  - text: Why do cats purr?
